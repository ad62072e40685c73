"""What any of our processes has to cope with: signals, a lost terminal, a full disk and a lack of memory."""

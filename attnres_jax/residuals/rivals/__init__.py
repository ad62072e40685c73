"""The newer rivals of Attention Residuals. docs/rivals.md names their sources, and says where we depart from them.

Each is written as a plugin would be: it implements members of `Scheme`, and nothing else in the library knows of it.
In their formulas h is the hidden state, e the embedding, f a sublayer and Norm an RMSNorm.
"""

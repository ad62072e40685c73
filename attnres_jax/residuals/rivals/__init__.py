"""The newer rivals of Attention Residuals. docs/explanations/rivals.md has their sources and our departures.

Each is written as a plugin would be: it implements members of `Scheme`, and nothing else in the library knows of it.
In their formulas h is the hidden state, e the embedding, f a sublayer and Norm an RMSNorm.
"""

"""StarGANv2-VC (Li, Zare and Mesgarani, 2021), on spectral envelopes and pitch."""

"""Samples from a local model, and computes each distinct token once.

local_model   messages in and out, with concurrent episodes batched together
sampler       prefill and decoding, pass by pass
scheduler     which requests run where: admission, rows that split, pre-emption
pages         which tokens each page of the cache holds
drafts        guesses at the next tokens, for speculative decoding
layout        the compiled shapes, and rows laid out as arrays
steps         one pass and its draws, on the device
reads         which pages a pass reads, and which slots each token sees, on the device
cache         the pages of keys and values, and attention over them, on the device
"""

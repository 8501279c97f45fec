"""Samples from a local model, and computes each distinct token once.

local_model   messages in and out, with concurrent episodes batched together
sampler       requests to arrays and back, on the host
steps         prefill and the decode loop, on the device
cache         the pool of keys and values, and the index of what it holds
"""

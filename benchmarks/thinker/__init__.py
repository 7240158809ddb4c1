"""Prefill and decode, their options, and the precision of the fast paths."""

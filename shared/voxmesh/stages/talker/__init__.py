"""The talker of voices that speak a clause at a time."""

import os

# Tests neither read nor fill the user's cache. Those of the cache itself turn it on in a folder of their own.
os.environ["STRIDA_CACHE_LIMIT"] = "0"

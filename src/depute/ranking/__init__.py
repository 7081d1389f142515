"""Ranks skills for a query by lexical (BM25) and semantic (embedding) similarity."""

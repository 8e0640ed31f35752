"""How much of real libraries compiles: python -m benchmarks.coverage"""

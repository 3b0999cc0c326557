"""Spark's Python daemon with holo imported, so that each forked worker need not import torch again."""

import gc
from runpy import run_module

import holo.spark.cleaning  # noqa: F401

if __name__ == "__main__":
    gc.freeze()  # a worker collects garbage after every task
    run_module("pyspark.daemon", run_name="__main__")

"""The granular experiments. Tests assert them; `python -m bench.validation` reports."""

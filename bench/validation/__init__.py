"""The experiments of docs/validation.md. Tests assert them; `python -m bench.validation` reports."""

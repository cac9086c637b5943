"""Batch jobs in OpenAI's format: a file of requests goes in, and a file with a record for each comes out.

The output is also the job's only record of progress. A run appends to it, and skips the lines that it already answers.
"""

"""Plans steps, submits them to an executor, and turns the results into outputs. `build.py` connects the parts."""

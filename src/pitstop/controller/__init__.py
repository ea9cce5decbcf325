"""The controller plans a run, starts its workers, takes its steps and saves it. It holds no weights."""

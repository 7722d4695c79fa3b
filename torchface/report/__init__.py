"""Write an experiment's result as CSV files, figures, HTML, LaTeX and TensorBoard logs."""

"""Using trained runs: which a folder stands for, and predicting, scoring, combining and exporting them."""

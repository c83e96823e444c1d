"""Tables, plots and the HTML page, from the records of runs. Nothing here trains or attacks."""

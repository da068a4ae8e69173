"""A History's report: tables, plots, the CSV file and the HTML page."""

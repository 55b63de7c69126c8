"""From the records that people have to a table with a row for each person and period."""

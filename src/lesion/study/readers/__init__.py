"""Files as streams of numbered rows. No reader but the workbook's holds a whole file."""

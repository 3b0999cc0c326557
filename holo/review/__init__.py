"""The local web application for reviewing a result and labelling cells or pairs."""

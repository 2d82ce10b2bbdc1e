"""What goes where: values and functions that move nothing."""

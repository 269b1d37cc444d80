"""Tables shared by the build and the run time. Nothing here imports torch."""

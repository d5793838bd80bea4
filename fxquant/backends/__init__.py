"""What runs a program: generated CPU code, or torch ops."""

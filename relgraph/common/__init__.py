"""What any program needs: errors, files, notes, seeds."""

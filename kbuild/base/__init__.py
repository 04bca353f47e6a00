"""What every other package needs: errors, files, child processes and Ray."""

"""What training and memory each do when the queries change."""

"""What the study is: who is analysed, from when, and what the weights cover. Every question is asked here."""

"""What a case is, and how a request is read and a reply judged."""

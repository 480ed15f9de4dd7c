"""The slow paths of a message: other threads, bounded mailboxes, deadlines and late answers."""

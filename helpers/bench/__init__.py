"""`seetell bench`: each job beside its peer, in processes of their own."""

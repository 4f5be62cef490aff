"""From data files to tokenised prompts."""

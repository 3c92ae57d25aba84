"""A report as text, Markdown, JUnit and annotations."""

"""Using a model: prompting, the guard, the fact check, the server and the web page."""

"""Tools for any agent, served over MCP: search, pages, documents, SQL, maths and Python."""

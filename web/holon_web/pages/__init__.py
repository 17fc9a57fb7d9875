"""One module for each entry of the menu. Each has a `router`, which `site.PAGES` lists."""

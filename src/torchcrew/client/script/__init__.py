"""What a script's text shows, before any rank has been started."""

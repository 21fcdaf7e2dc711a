//! The REST server, its client and the web page.

//! Credentials and mutual-TLS dialling.

//! Slow links, bad name servers and proxies.

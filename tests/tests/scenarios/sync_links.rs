//! Root follows no link that another user could have planted.

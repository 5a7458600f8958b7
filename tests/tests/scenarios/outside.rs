//! etcd and S3 as operators set them up.

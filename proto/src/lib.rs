//! Leasehand's gRPC protocol and stored records.

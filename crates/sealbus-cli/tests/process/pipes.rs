//! Durable subscribers that write to pipes and files, and publishers that resume.

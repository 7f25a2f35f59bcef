//! Files that loggers, spreadsheets and record systems write.

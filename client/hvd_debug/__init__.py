"""Find which rank holds up which operation in a hung distributed job."""

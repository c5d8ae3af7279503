"""What every package needs: records, settings files, reading and writing, the journal and progress."""

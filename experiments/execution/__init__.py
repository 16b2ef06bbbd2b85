"""Where and in what batches a study's rows are computed. Nothing here touches a run folder."""

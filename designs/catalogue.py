"""The shipped studies by name. Listing them imports none."""

STUDIES = {
    "ownership": "Ownership",
    "channels": "Audit",
    "repair": "Repair",
    "predictions": "Predictions",
    "localize": "Localize",
    "probe": "Probing",
    "cue-mediation": "CueMediation",
    "conflict-patching": "ConflictPatching",
    "rusi": "Rusi",
}
"""The studies that a protocol can name, each with the name of its class in `designs`."""

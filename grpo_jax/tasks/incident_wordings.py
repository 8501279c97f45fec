"""How each kind of request is worded. The last wording of each is never used in training."""

WORDINGS = {
    "look_up": (
        "What is the {field} of {id}?",
        "Tell me the current {field} of {id}.",
        "Which {field} does {id} have?",
        "For {id}, I need the {field}.",
    ),
    "filter": (
        "Which incident has {filters}?",
        "Find the incident with {filters}.",
        "Name the incident that has {filters}.",
        "I am looking for the incident with {filters}.",
    ),
    "count": (
        "How many incidents have {filters}?",
        "Count the incidents with {filters}.",
        "What is the number of incidents with {filters}?",
        "Give me the total of incidents with {filters}.",
    ),
    "first": (
        "What was the first {field} of {id}?",
        "Which {field} did {id} start with?",
        "Tell me the original {field} of {id}.",
        "Which {field} did {id} have at first?",
    ),
    "previous": (
        "What was the previous {field} of {id}?",
        "Which {field} did {id} have before this one?",
        "Tell me the last {field} but one of {id}.",
        "Before its current {field}, which did {id} have?",
    ),
    "assign": (
        "Assign {id} to {value}.",
        "Hand {id} over to {value}.",
        "Let {value} take {id}.",
        "{id} should go to {value}.",
    ),
    "resolve": (
        "Resolve {id}.",
        "{id} is fixed. Record that.",
        "Mark {id} as resolved.",
        "Please set {id} to resolved.",
    ),
    "assign_alike": (
        "Assign {id} to the {field} of {other}.",
        "Give {id} the same {field} as {other}.",
        "The {field} of {other} should take {id}.",
        "Hand {id} to the {field} that has {other}.",
    ),
    "resolve_found": (
        "Resolve the incident with {filters}.",
        "The incident with {filters} is fixed. Record that.",
        "Mark the incident that has {filters} as resolved.",
        "Please set the incident with {filters} to resolved.",
    ),
}

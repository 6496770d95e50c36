#!/usr/bin/env python3
"""Writes the tutorial's data into the current folder: made-up letters to a ferry company, each with its booking as JSON.

messages.jsonl has 240 to train on. unseen.jsonl has 30 more, from other people and to other islands.
"""

import json
import random
from pathlib import Path

FIRST_NAMES = ["Ada", "Ben", "Cora", "Dev", "Elsa", "Femi", "Gwen", "Hugo", "Ines", "Jon", "Kira", "Leo", "Mona", "Nils", "Omar", "Pia", "Quinn", "Rosa", "Sam", "Tara"]
SURNAMES = ["Abbott", "Brandt", "Costa", "Dunn", "Evans", "Fox", "Gray", "Holm", "Ito", "Jensen", "Khan", "Lund", "Moss", "Novak", "Okafor", "Park", "Reid", "Silva", "Torres", "Wells"]
ISLANDS = ["Skye", "Mull", "Arran", "Islay", "Jura", "Lewis", "Barra", "Coll", "Tiree", "Bute", "Eigg", "Rum", "Iona", "Gigha", "Lismore", "Raasay", "Harris", "Canna", "Muck", "Colonsay"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
OPENINGS = ["Hello,", "Dear ferry office,", "Good morning,", "Hi there,", "To the booking desk,"]
TRIPS = ["We would like to sail to {to} on {day}.", "Could you get us over to {to} this {day}?", "Our plan is to reach {to} on {day}."]
PARTIES = ["There will be {seats} of us.", "Please keep {seats} seats.", "We are a party of {seats}."]
CARS = {True: ["We are bringing the car.", "We need room for our car too."], False: ["We are coming on foot.", "The car stays at home."]}
PEOPLE = ["My sister", "Our neighbour", "A friend from work", "My father", "Our eldest", "The man at the hotel", "My aunt"]
CHATTER = [
    "{person} went to {island} {number} years ago, and still talks about the beaches and the long light evenings there.",
    "{person} says that the cafe on board sells a very good soup, so I hope that it will be open when we cross.",
    "I tried to ring your office last {weekday}, but the line was busy for {number} minutes and I had to give up.",
    "We had thought about {island} at first, but every cottage that we liked there was taken for the whole season.",
    "{person} gets seasick rather easily, and has asked me to find out whether the crossing is often rough.",
    "The forecast speaks of wind and showers, though it has been wrong so often this year that I pay it little mind.",
    "It is about {number} hours from our house to the harbour, so we shall be setting off well before breakfast.",
    "{person} once left an umbrella on one of your boats, and your crew were kind enough to send it back by post.",
    "I could not make the form on your website work, as it kept going back to the first page whenever I pressed a button.",
    "We hope to see otters and eagles, and have borrowed a heavy pair of binoculars and a book about sea birds.",
    "{person} has to be back at work on the {weekday} after, but we will write about the return trip separately.",
]


def record(draw: random.Random, part: slice) -> dict[str, str]:
    """`part` says which of the names and the islands it may have."""
    name, car = f"{draw.choice(FIRST_NAMES[part])} {draw.choice(SURNAMES[part])}", draw.random() < 0.5
    booking = {"name": name, "to": draw.choice(ISLANDS[part]), "day": draw.choice(DAYS), "seats": draw.randint(2, 9), "car": car}
    asides = round(3 * 7.4 ** draw.random() ** 2)
    sentences = [
        draw.choice(CHATTER).format(person=draw.choice(PEOPLE), island=draw.choice(ISLANDS[part]), weekday=draw.choice(DAYS), number=draw.randint(2, 9))
        for _ in range(asides)
    ]
    sentences += [draw.choice(forms).format(**booking) for forms in (TRIPS, PARTIES, CARS[car])]
    draw.shuffle(sentences)
    return {"prompt": f"{draw.choice(OPENINGS)}\n\n{' '.join(sentences)}\n\nKind regards,\n{name}", "completion": json.dumps(booking)}


def main() -> None:
    draw = random.Random(0)
    for file, count, part in [("messages.jsonl", 240, slice(16)), ("unseen.jsonl", 30, slice(16, None))]:
        Path(file).write_text("".join(json.dumps(record(draw, part)) + "\n" for _ in range(count)))


if __name__ == "__main__":
    main()

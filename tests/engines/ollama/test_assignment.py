from hypothesis import given
from hypothesis import strategies as st

from doctor.engines.ollama.assignment import LayerAssignment

SIZES = st.lists(st.integers(0, 50), max_size=12)
ROOMS = st.lists(st.integers(0, 200), max_size=4).map(lambda rooms: list(enumerate(rooms)))


def one_layer_at_a_time(sizes, rooms):
    waiting = list(sizes)
    for _, room in reversed(rooms):
        while waiting and waiting[-1] <= room:
            room -= waiting.pop()
    return len(sizes) - len(waiting)


@given(SIZES, ROOMS)
def test_as_many_layers_as_fit_are_placed_in_order_and_no_room_overflows(sizes, rooms):
    places = LayerAssignment(sizes, rooms).places()
    assert len(places) == one_layer_at_a_time(sizes, rooms)
    assert places == sorted(places)
    placed = list(zip(places, sizes[len(sizes) - len(places) :], strict=True))
    assert all(sum(size for where, size in placed if where == place) <= room for place, room in rooms)


def test_each_gpu_gives_the_same_share_of_its_room():
    assert LayerAssignment([10] * 6, [(0, 200), (1, 100)]).places() == [0, 0, 0, 0, 1, 1]


def test_layers_that_were_asked_for_are_placed_without_room():
    assert LayerAssignment([10] * 4, [(0, 15)]).places() == [0]
    assert LayerAssignment([10] * 4, [(0, 15)], is_forced=True).places() == [0] * 4

from exeunt._rules.edges import Edges


def test_a_link_made_from_both_ends_at_once_is_not_refused_by_the_dead():
    edges = Edges()
    edges.link("linked")
    edges.close()
    assert edges.accept_link("linked") and not edges.accept_link("late")
    assert list(edges.publish()[0]) == ["linked"]

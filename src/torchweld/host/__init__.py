"""Every private name of torch that torchweld uses, behind feature tests."""
